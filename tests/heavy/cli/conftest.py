from tests.cli.test_remote_models import env, quantized  # noqa: F401
from tests.models.conftest import fetch_in_process, home, hub  # noqa: F401
