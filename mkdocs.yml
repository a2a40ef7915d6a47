site_name: measureformer
site_description: Measure-valued transformers in JAX, with proven and witnessed Wasserstein stability.

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Start:
      - index.md
      - concepts.md
      - guide.md
      - glossary.md
  - Tutorials:
      - tutorials/prediction.md
      - tutorials/stable-classifier.md
      - tutorials/shrink-a-prompt.md
      - tutorials/new-layer.md
      - tutorials/cross-attention.md
      - tutorials/gpt2.md
      - tutorials/certified-training.md
  - How to:
      - command-line.md
      - probes.md
      - certificates.md
      - stable.md
      - training.md
      - transport.md
      - pretrained.md
      - flax.md
      - compression.md
  - The papers:
      - theory.md
      - proofs.md
      - tasks.md
      - reasoning.md
      - control.md
      - Studies:
          - studies/stability.md
          - studies/approximation.md
          - studies/smoothness.md
          - studies/arithmetic.md
          - studies/search-shift.md
          - studies/depth-shift.md
          - studies/latent-reasoning.md
          - studies/optimal-control.md
          - studies/gaussian-flow.md
          - studies/certified.md
          - studies/cache.md
  - Reference:
      - API:
          - api.md
          - api/core.md
          - api/kernels.md
          - api/transport.md
          - api/io.md
          - api/results.md
          - api/sampling.md
          - api/bounds.md
          - api/probes.md
          - api/stable.md
          - api/decoding.md
          - api/training.md
          - api/tasks.md
          - api/reasoning.md
          - api/control.md
          - api/studies.md
      - formats.md
      - backends.md
      - performance.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-mml-chtml.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Layers get their constructors at run time, where the docs tool cannot see them.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_root_heading: false
            show_root_toc_entry: false
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
