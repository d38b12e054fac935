site_name: statmech_jax
theme: readthedocs
strict: true
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: "*.py"
markdown_extensions: [tables, fenced_code]
plugins:
  - search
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
  - index.md
  - models.md
  - statuses.md
  - averages.md
  - phases.md
  - studies.md
  - extending.md
  - cli.md
  - clusters.md
  - committee.md
  - perceptrons.md
  - simulation.md
  - methods.md
  - correctness.md
  - performance.md
  - architecture.md
  - api.md
