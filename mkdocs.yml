site_name: statmech_jax
theme: readthedocs
extra_css: [outputs.css]
use_directory_urls: false  # so that the links work in a site opened from disk
strict: true
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: "*.py*"
markdown_extensions: [tables, fenced_code]
hooks: [docs/hooks.py]
watch: [notebooks]
plugins:
  - search
  - ipynb
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
nav:
  - Start here: index.md
  - Tutorial:
      - notebooks/1-a-first-model.ipynb
      - notebooks/2-grids.ipynb
      - notebooks/3-gradients-and-fits.ipynb
      - notebooks/4-phases.ipynb
      - notebooks/5-a-family-of-your-own.ipynb
      - switching.md
  - Examples:
      - notebooks/committee-machine.ipynb
      - notebooks/capacity-and-rsb.ipynb
      - notebooks/double-descent.ipynb
      - notebooks/a-real-spectrum.ipynb
      - notebooks/the-parisi-solution.ipynb
      - notebooks/learning-in-time.ipynb
      - notebooks/a-large-sweep.ipynb
  - Reference:
      - models.md
      - printed.md
      - statuses.md
      - averages.md
      - proximal.md
      - labels.md
      - studies.md
      - phases.md
      - dynamics.md
      - replicas.md
      - extending.md
      - cli.md
      - clusters.md
      - api.md
  - Built-in families:
      - committee.md
      - perceptrons.md
      - simulation.md
  - Background:
      - methods.md
      - correctness.md
      - performance.md
      - architecture.md
