site_name: pullback
site_description: Tensors with composable automatic differentiation and a fusing compiler
strict: true
hooks: [tools/site_hooks.py]
watch: [CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

# In strict mode, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the default fonts come from another host
  features:
    - navigation.expand
    - navigation.footer
    - navigation.indexes
    - navigation.tabs
    - search.highlight
extra_css: [site.css]

plugins:
  - search:
      # Also split at dots and brackets, so that "cholesky" finds pb.linalg.cholesky(x).
      separator: '[\s\-.,:=()\[\]"/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Guide:
      - Home: index.md
      - Getting started:
          - quickstart.md
          - script.md
          - porting.md
          - Differences: differences.md
      - Core:
          - transformations.md
          - shapes.md
          - custom.md
          - files.md
          - faults.md
      - Deep learning:
          - layers.md
          - training.md
          - data.md
          - metrics.md
          - models.md
          - onnx.md
      - Science:
          - linalg.md
          - spectra.md
          - einsum.md
          - solvers.md
          - sparse.md
          - special.md
          - distributions.md
          - signal.md
      - Deployment:
          - platforms.md
          - export.md
          - devices.md
          - cuda.md
          - distributed.md
  - API reference: [] # tools/site_hooks.py fills this from docs/api/index.md
  - The project:
      - performance.md
      - Accuracy: accuracy.md
      - proofs.md
      - array-api.md
      - architecture.md
      - CONTRIBUTING.md
  - Changelog: CHANGELOG.md
