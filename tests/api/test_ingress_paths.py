"""The chart's Ingress lists the server's paths, so a new route must be added there."""

from pathlib import Path

import yaml

from fitserve.api.app import ROUTES, create_app
from fitserve.api.http.access import Access, access_of
from fitserve.api.state import ApiOptions
from tests.api.scripted import ScriptedModels

LISTED = Path(__file__).parents[2] / "charts/fitserve/files/ingress-paths.yaml"
STEERING_PATHS = {path for route in ROUTES if access_of(route) is Access.ADMIN for path in route.paths}


def routes_not_reached_by(paths):
    """Takes pairs of a pathType and a path. Each must lead somewhere."""
    routes = {route.path for route in create_app(ScriptedModels(), ApiOptions()).routes}
    reached = [
        {route for route in routes if route == path or (kind != "Exact" and route.startswith(f"{path.rstrip('/')}/"))}
        for kind, path in paths
    ]
    assert all(reached)
    return routes.difference(*reached)


def test_the_ingress_lists_every_route_but_those_that_steer():
    paths = [(kind, path) for kind, paths in yaml.safe_load(LISTED.read_text()).items() for path in paths]
    assert routes_not_reached_by(paths) == STEERING_PATHS >= {"/limits", "/models/load", "/models/unload"}
