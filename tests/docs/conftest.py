from tests.support.service import (
    client,  # noqa: F401
    service,  # noqa: F401
)
