"""The sets that move no row, and only change the weights of the rows."""
