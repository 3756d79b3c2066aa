"""The parts of `typhoon-mla`: its two attention stages, the launches around them, and the choice of form."""
