# An MLflow server and Weights & Biases' client, for tests/report. MLflow's pins conflict with those of oracles.yml.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pip:
      - wandb==0.31.*
      - mlflow-skinny==3.19.*
      # What `mlflow server` needs of the full package, which also brings SciPy, scikit-learn, Matplotlib and Arrow.
      - aiohttp==3.*
      - alembic==1.*
      - flask==3.*
      - flask-cors==6.*
      - graphene==3.*
      - huey==3.*
      - pandas==3.*
      - sqlalchemy==2.*
