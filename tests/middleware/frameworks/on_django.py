from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin

from tests.middleware.frameworks import work


def blocking(request, action):
    return HttpResponse(work.blocking(action, request.body))


async def waiting(request, action):
    return HttpResponse(await work.waiting(action, request.body))


class AnswersEveryError(MiddlewareMixin):
    def process_exception(self, request, error):
        return HttpResponse(status=500) if request.path.endswith("wrapped") else None


urlpatterns = [path("sync/<action>", blocking), path("async/<action>", waiting)]
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for tests",
    MIDDLEWARE=[f"{__name__}.AnswersEveryError"],
)
app, wsgi = get_asgi_application(), get_wsgi_application()
