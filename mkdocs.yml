site_name: camber
site_description: The curvature of neural networks, for PyTorch and JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            members_order: source
            docstring_options:
              warn_missing_types: false
nav:
  - Start: index.md
  - Using camber:
      - Which quantity, at what cost: quantities.md
      - Definitions and scalings: definitions.md
      - What works, is slow or is refused: support.md
      - Spectra, traces and solves: algorithms.md
      - Hessian backpropagation: hbp.md
      - In a training loop: training.md
      - Optimizers: optimizers.md
      - The report: report.md
      - JAX: jax.md
      - Large models and several machines: scaling.md
      - Saving results: saving.md
      - Moving from a peer: migration.md
      - Examples: examples.md
  - Inside:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
  - Reference: reference.md
