site_name: lmloom
site_description: Assemble a language model from plugins, and find out whether your idea is better.
docs_dir: build/docs # docs/stage.py writes it.
use_directory_urls: false

theme:
  variant: classic
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }
extra_css: [wide.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub's

nav:
  - Home: README.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/first-idea.md
      - tutorials/plugin.md
      - tutorials/chat-model.md
      - tutorials/theory.md
  - How-to guides:
      - guides/install.md
      - guides/data.md
      - guides/training.md
      - guides/models.md
      - guides/evaluation.md
      - guides/trials.md
      - guides/campaigns.md
      - guides/sweeps.md
      - guides/generation.md
      - guides/pretrained.md
      - guides/tasks.md
      - guides/chat.md
      - guides/preferences.md
      - guides/export.md
      - guides/scaling.md
      - guides/python.md
      - guides/troubleshooting.md
      - Changelog: repository/CHANGELOG.md
  - Reference:
      - reference/commands.md
      - reference/output.md
      - reference/spec-files.md
      - reference/spec-keys.md
      - reference/parts.md
      - reference/methods.md
      - reference/api.md
      - reference/run-folder.md
      - reference/hub.md
      - reference/glossary.md
  - Plugins:
      - plugins/README.md
      - The model:
          - plugins/tokenizer.md
          - plugins/embedding.md
          - plugins/encoder.md
          - plugins/head.md
          - plugins/projection.md
          - plugins/adapter.md
      - The transformer:
          - plugins/attention.md
          - plugins/attention_mod.md
          - plugins/positions.md
          - plugins/norm.md
          - plugins/residual.md
      - Training:
          - plugins/modules.md
          - plugins/objective.md
          - plugins/regularizer.md
          - plugins/optimizer.md
          - plugins/data.md
          - plugins/loader.md
          - plugins/parallel.md
      - Inference:
          - plugins/processor.md
          - plugins/decoder.md
          - plugins/drafter.md
          - plugins/kernels.md
          - plugins/family.md
          - plugins/probe.md
      - plugins/others.md
      - reference/plugin-api.md
      - reference/laws.md
  - Explanation:
      - explanation/architecture.md
      - explanation/trials.md
      - explanation/campaigns.md
      - explanation/budgets.md
      - explanation/flops.md
      - explanation/engine.md
      - explanation/benchmarks.md
      - CONTRIBUTING.md
