"""A package, because Opacus installs one of this name, which would hide a plain folder."""
