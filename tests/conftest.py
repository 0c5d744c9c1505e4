"""Run the longest files first. A core takes one file at a time, so a long last one would leave the other idle."""

LONGEST_FIRST = (
    "tests/heavy/test_soak.py",
    "tests/heavy/test_pictures.py",
    "tests/heavy/test_openapi.py",
    "tests/heavy/test_flood.py",
    "tests/heavy/test_embeddings.py",
    "tests/heavy/test_installing.py",
    "tests/heavy/test_draft.py",
    "tests/heavy/test_estimates.py",
    "tests/heavy/agents/",
    "tests/heavy/deploy/",
    "tests/test_install_engine.py",
    "tests/serving/",
    "tests/supervisor/",
    "tests/engine/",
    "tests/cli/",
    "tests/api/",
    "tests/models/",
)


def pytest_collection_modifyitems(items):
    def place(item):
        places = (index for index, start in enumerate(LONGEST_FIRST) if item.nodeid.startswith(start))
        return next(places, len(LONGEST_FIRST))

    items.sort(key=place)
