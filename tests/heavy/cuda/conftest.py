from tests.rig.cuda import cuda_backend


def pytest_collection_finish():
    """The first build would outlast any one test's time limit."""
    cuda_backend()
