"""The networks, solvers and optimiser. Tensors only: no files and no NumPy."""
