from tests.rig.vulkan import vulkan_backend


def pytest_collection_finish():
    """The first build would outlast any one test's time limit."""
    vulkan_backend()
