"""Survey the data, then train every stage of a config in one loop."""
