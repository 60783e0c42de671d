site_name: jaxshard
site_description: Flax NNX transformers that run on any jax.sharding mesh
theme: { name: readthedocs, highlightjs: false }
nav:
  - index.md
  - Models:
      - models.md
      - experts.md
      - qwen3.5.md
      - image-to-text.md
      - blip2.md
      - vision.md
      - video.md
      - weights.md
  - Training:
      - training.md
      - parallelism.md
      - float8.md
      - checkpoints.md
      - lora.md
      - quantised.md
      - post-training.md
  - Generation:
      - generation.md
      - engine.md
  - Hardware and speed:
      - attention.md
      - gpu.md
      - tpu.md
      - planning.md
      - performance.md
  - Reference:
      - migrating.md
      - architecture.md
      - adding-a-model.md
      - api.md
validation: { anchors: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false }
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            merge_init_into_class: true
            show_root_full_path: false
            show_source: false
