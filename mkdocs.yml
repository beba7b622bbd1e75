site_name: optimcore
site_description: Gradient optimizers for plain arrays
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Using:
      - tutorial.md
      - guide.md
      - choosing.md
      - tuning.md
      - long-runs.md
      - small-state.md
      - fine-tuning.md
      - sparse.md
      - distributed.md
      - losses.md
      - constraints.md
      - estimators.md
      - frameworks.md
      - pytorch.md
      - migrating.md
      - minimize.md
      - compat.md
      - conventions.md
      - limits.md
      - gpu.md
      - performance.md
  - Extending:
      - writing-rules.md
      - writing-classes.md
      - backends.md
      - checkpoint-format.md
      - architecture.md

# This adds a reference page for each public module, and its entry in `nav`.
hooks: [docs/_hooks/reference.py]
exclude_docs: _hooks/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            # PerParameterOptimizer's docstring describes its hooks once for all classes.
            filters: ["!^_", "!^(rule|state_keys|takes_keywords|wrap)$"]
