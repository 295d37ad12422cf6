site_name: dro_optax
theme:
  name: readthedocs
  highlightjs: false
strict: true
nav:
  - index.md
  - Steps: [moving-from-muon.md, choosing-a-step-rule.md, steps-math.md, steps-benchmarks.md]
  - Losses:
      - losses.md
      - choosing-epsilon-and-radius.md
      - solve.md
      - losses-math.md
      - losses-benchmarks.md
      - studies.md
  - sharding.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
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
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
