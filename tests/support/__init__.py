"""What tests and benchmarks share: real servers, servers whose true figures are known, and seeded traffic."""
