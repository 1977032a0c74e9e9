"""What goes over the wire, and its limits."""
