"""The estimate H of the inverse Hessian: one interface, and its kinds."""
