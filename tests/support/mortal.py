from lensq.infra.redis.client import QueueError
from lensq.infra.store.base import StoreError
from lensq.service.services import Services


class KilledError(BaseException):
    pass


FAILURES = (KilledError, StoreError, QueueError)


class Mortal:
    """Passes calls on until call number `last`. Its process is then killed; or that one call is
    carried out and left unanswered."""

    def __init__(self, target, error, calls, last, how):
        self._target, self._error, self._plan = target, error, (calls, last, how)

    def __getattr__(self, name):
        def call(*arguments, **options):
            calls, last, how = self._plan
            if (number := next(calls)) >= last and how == "killed":
                raise KilledError
            answer = getattr(self._target, name)(*arguments, **options)
            if number == last:
                raise self._error("no answer")
            return answer

        return call


def mortal(services, calls, last, how="killed"):
    in_redis = (
        Mortal(x, QueueError, calls, last, how) for x in (services.queue, services.task_queue)
    )
    store = Mortal(services.store, StoreError, calls, last, how)
    return Services(services.settings, store, *in_redis, services.fleet)
