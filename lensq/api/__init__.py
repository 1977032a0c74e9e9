"""HTTP only: routes, keys and error bodies."""
