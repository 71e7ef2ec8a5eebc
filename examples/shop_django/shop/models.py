from django.db import models


class Order(models.Model):
    email = models.EmailField()
    cents = models.PositiveIntegerField()
    status = models.CharField(max_length=10, default="placed")


class Invoice(models.Model):
    order = models.OneToOneField(Order, models.CASCADE, primary_key=True)
    text = models.TextField()


class SentMail(models.Model):
    subject = models.CharField(max_length=100, primary_key=True)
