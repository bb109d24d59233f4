site_name: gpytorch_constraints
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            inherited_members: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - shapes.md
  - Basis models: [basis-models.md, maxmod.md]
  - Chance constraints: [chance-constraints.md, corrections.md, inverse-problems.md]
  - Other tools: [sklearn.md, botorch.md, plotting.md, qp-layer.md, large-data.md]
  - Mathematics: [basis-method.md, truncated-gaussian.md, method.md]
  - troubleshooting.md
  - migrating.md
  - benchmarks.md
  - api.md
