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
  - Tutorial: index.md
  - Guides:
      - Your model and its loss: models.md
      - Spectra: spectrum.md
      - Per-sample statistics and diagonals: quantities.md
      - Kronecker factors: kronecker.md
      - Influence: influence.md
      - Laplace approximation: laplace.md
      - The neural tangent kernel: ntk.md
      - In a training loop: training.md
      - Optimizers: optimizers.md
      - Differentiable results: differentiable.md
      - Hessian backpropagation: hbp.md
      - Large models and several machines: scaling.md
      - Sharded models: sharding.md
      - JAX: jax.md
      - The report: report.md
      - Saving results: saving.md
      - Moving from a peer: migration.md
      - Examples: examples.md
  - Look-up:
      - Definitions and scalings: definitions.md
      - What works, is slow or is refused: support.md
      - Algorithms: algorithms.md
      - Reference: reference.md
  - Inside:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
