import os
from urllib.parse import quote

INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SHOP_DATABASE", "shop.db"),
        "CONN_MAX_AGE": 60,
        # Several processes write. This has them wait for each other, and not fail as "locked".
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

EVENTBUS_DATABASE = f"sqlite:///{quote(DATABASES['default']['NAME'])}"
EVENTBUS_BROKER = os.environ.get("EVENTBUS_BROKER", EVENTBUS_DATABASE)

EMAIL_HOST = os.environ.get("SMTP_HOST", "localhost")
EMAIL_PORT = int(os.environ.get("SMTP_PORT", "1025"))
EMAIL_TIMEOUT = 10

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "INFO"},
}
