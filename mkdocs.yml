site_name: dro_optax
theme:
  name: readthedocs
  highlightjs: false
strict: true
nav:
  - index.md
  - glossary.md
  - Steps:
      - transformers.md
      - moving-from-muon.md
      - layouts.md
      - whitening.md
      - choosing-a-step-rule.md
      - checkpoints.md
      - steps-math.md
  - Losses:
      - losses.md
      - reweighting.md
      - choosing-epsilon-and-radius.md
      - estimators.md
      - worst-case.md
      - robust-networks.md
      - wasserstein.md
      - losses-math.md
  - Whole problems: [solve.md, constraints.md, validation.md]
  - Benchmarks:
      - training-benchmarks.md
      - steps-benchmarks.md
      - h100-estimates.md
      - losses-benchmarks.md
      - studies.md
  - sharding.md
  - extending.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
