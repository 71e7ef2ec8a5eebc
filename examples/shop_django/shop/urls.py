from django.urls import path

from shop.views import OrderView

urlpatterns = [path("orders/<int:order_id>", OrderView.as_view())]
