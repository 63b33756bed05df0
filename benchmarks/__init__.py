"""Benchmarks. This is a package because Opacus installs one that would shadow a plain folder."""
