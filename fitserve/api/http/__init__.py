"""What every route needs of HTTP: access control, bodies, connections and server-sent events."""
