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
