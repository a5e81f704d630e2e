"""How a plan is found. Each search takes a `Problem` and a first guess, and gives a `Plan`."""
