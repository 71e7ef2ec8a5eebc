from django.core.management.base import BaseCommand

from shop import billing, mail
from shop.bus import bus


class Command(BaseCommand):
    help = "Handle the shop's events until SIGTERM or Ctrl-C."

    def handle(self, *args, **options):
        bus.include(billing.router)
        bus.include(mail.router)
        bus.run()
