site_name: jaxdp
site_description: Dynamic programming for finite Markov decision processes, with true error bounds
use_directory_urls: false # so that the built site can be read from disk

theme:
  name: readthedocs

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # One line may describe several parameters. tests/test_reference.py checks the names.
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            show_root_heading: true
            show_source: false

nav:
  - Getting started:
      - index.md
      - tutorial.md
      - choosing.md
  - Describing a problem:
      - models.md
      - large-models.md
      - structured-models.md
      - continuous-time.md
      - migrating.md
      - model-checking.md
      - learning.md
      - problems.md
  - Solving it:
      - solvers.md
      - undiscounted.md
      - finite-horizons.md
      - average-reward.md
      - estimation.md
      - constraints.md
      - robustness.md
      - more-solvers.md
      - command-line.md
  - Using the result:
      - simulation.md
      - gradients.md
      - plots.md
      - files.md
  - Working at scale:
      - sweeps.md
      - long-runs.md
      - compilation.md
      - devices.md
      - clusters.md
      - benchmarks.md
  - Reference:
      - reference/models.md
      - reference/solvers.md
      - reference/results.md
      - reference/analysis.md
      - reference/sweeps.md
      - reference/readers.md
      - reference/learning.md
      - reference/problems.md
  - Contributing:
      - architecture.md
