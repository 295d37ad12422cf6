"""Problems with exact answers, shared by the tests and the benchmarks."""
