"""Write a model in forms that run without torch."""
