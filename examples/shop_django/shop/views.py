import json

from django.db import connection, transaction
from django.forms import model_to_dict
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views import View

from shop.bus import bus
from shop.events import OrderPlaced
from shop.models import Order


class OrderView(View):
    def get(self, request, order_id):
        return JsonResponse(model_to_dict(get_object_or_404(Order, id=order_id)))

    def put(self, request, order_id):
        """The client chooses the id, so it can repeat a request and still have one order."""
        if (fields := parse(request.body)) is None:
            return error(400, "Give an email, and cents above 0.")
        with transaction.atomic():
            order, created = Order.objects.get_or_create(id=order_id, defaults=fields)
            if created:
                # The event commits with the row, so neither can exist without the other.
                bus.publish(OrderPlaced(order_id, **fields), transaction=connection)
        if (order.email, order.cents) != (fields["email"], fields["cents"]):
            return error(409, "Another order has this id.")
        return JsonResponse(model_to_dict(order), status=202)


def parse(body):
    try:
        given = json.loads(body)
    except ValueError:
        return None
    match given:
        case {"email": str(email), "cents": int(cents)} if cents > 0:
            return {"email": email, "cents": cents}
    return None


def error(status, message):
    return JsonResponse({"error": message}, status=status)
