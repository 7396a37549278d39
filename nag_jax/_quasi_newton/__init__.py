"""The quasi-Newton methods: one iteration, built from interchangeable parts."""
