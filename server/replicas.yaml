# llamita on Ray Serve. docs/deployment.md says how to run it.
http_options:
  host: 127.0.0.1  # 0.0.0.0 to take requests from other machines
  port: 8000

applications:
  - name: llamita
    import_path: llamita.server.replicas:app
    runtime_env:
      env_vars:  # any setting of docs/settings.md
        LLAMITA_MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
    deployments:
      - name: llamita
        ray_actor_options:
          num_cpus: 1  # also the engine's threads
        max_ongoing_requests: 64  # LLAMITA_MAX_BATCH, so that requests wait where any replica can take them
        max_queued_requests: 256  # at each proxy; past it, 503
        graceful_shutdown_timeout_s: 60
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 8
          upscale_delay_s: 10
          downscale_delay_s: 300
