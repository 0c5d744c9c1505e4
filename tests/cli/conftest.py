from tests.cli.steering import run  # noqa: F401
from tests.models.conftest import fetch_in_process, home, hub  # noqa: F401
