"""The trusted side of the boundary. `doors` answers an agent, under a `clock` and a `meter`."""
