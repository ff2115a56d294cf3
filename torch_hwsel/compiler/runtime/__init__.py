"""Running a compiled partition as eager mode would, checking it, and recomputing its forward."""
