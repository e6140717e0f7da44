site_name: jax_relax
site_description: Differentiable argmax, one-hot, top-k and gather for JAX
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [tables.css]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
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
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_bases: false
            docstring_section_style: list
nav:
  - Tutorial: index.md
  - Find your job: jobs.md
  - Guides:
      - Which method?: which-method.md
      - Temperature: temperature.md
      - Recipes: recipes.md
      - Gates, comparisons and rounding: gates.md
      - Sorting, matching and solvers: order.md
      - Structured choices: structures.md
      - Sparse attention: attention.md
      - Custom gradients: custom-gradients.md
      - Dead gradients: dead-gradients.md
      - Revive a gradient: relax.md
      - Unbiased gradients: expectation.md
      - Flax modules: flax.md
      - Quantisers: quantizers.md
      - Router: router.md
      - Many devices: many-devices.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - Flax API: api-flax.md
      - Numerical contract: contract.md
      - Training results: results.md
      - Performance: performance.md
      - GPUs and TPUs: cards.md
      - Architecture: architecture.md
