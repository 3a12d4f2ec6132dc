"""Small models by name: ``CASES[name]()`` gives a seeded model in eval mode and two valid calls."""

from corpus import libraries, patterns

CASES = libraries.CASES | patterns.CASES
