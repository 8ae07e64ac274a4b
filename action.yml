name: GenEval 2 gate
description: Fail when a text-to-image model scores worse than a committed baseline, on the baseline's benchmark.
inputs:
  baseline:
    description: The baseline's run directory.
    required: true
  candidate:
    description: A finished run to test. Without it, the baseline's model is run again.
    default: ""
  max-drop:
    description: The largest acceptable drop, in points. Without it, any significant drop fails.
    default: ""
  args:
    description: More flags of evals.regression, separated by spaces, such as "--lora new.safetensors --metric gm".
    default: ""
  python-version:
    description: The Python to set up. Leave it empty to use the job's own, with the packages that it has.
    default: "3.14"
outputs:
  verdict:
    description: passed, failed, undecided, or error if the gate could not run.
    value: ${{ steps.gate.outputs.verdict }}
  score:
    description: The tested run's primary metric, in percent.
    value: ${{ steps.gate.outputs.score }}
  baseline-score:
    description: The baseline's primary metric on the same prompts, in percent.
    value: ${{ steps.gate.outputs.baseline-score }}
  difference:
    description: score minus baseline-score, in points. Empty if either is only a lower bound.
    value: ${{ steps.gate.outputs.difference }}
  metrics:
    description: A JSON object with both scores and the difference's interval, for every headline metric.
    value: ${{ steps.gate.outputs.metrics }}
  report:
    description: The path of the gate's Markdown report.
    value: ${{ steps.gate.outputs.report }}
  run-directory:
    description: The path of the tested run's directory, which has its report.html.
    value: ${{ steps.gate.outputs.run-directory }}
runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
    # hashFiles and setup-python's cache ignore files outside the workspace, such as this action's pyproject.toml.
    - name: Compute the cache key
      id: key
      shell: python
      run: |
        import hashlib, os, sys, time
        from importlib.metadata import distributions
        from pathlib import Path

        requirements = Path(os.environ["GITHUB_ACTION_PATH"], "pyproject.toml").read_bytes()
        installed = sorted(str(each.name) for each in distributions())  # pip downloads only what the job lacks.
        checksum = hashlib.sha256(repr([sys.version, requirements, installed]).encode()).hexdigest()
        month = time.strftime("%Y-%m")  # A cache is immutable, and unpinned dependencies get new releases.
        with open(os.environ["GITHUB_OUTPUT"], "a") as file:
            print(f"key=geneval2-pip-{os.environ['RUNNER_OS']}-{os.environ['RUNNER_ARCH']}-{month}-{checksum}", file=file)
    - id: restore
      uses: actions/cache/restore@v6
      with:
        path: ${{ runner.temp }}/geneval2-pip
        key: ${{ steps.key.outputs.key }}
    - name: Install
      shell: bash
      env:
        PIP_CACHE_DIR: ${{ runner.temp }}/geneval2-pip
      run: python -m pip install "$GITHUB_ACTION_PATH"
    # actions/cache would save only after a successful job, and so never after a failed gate.
    - if: steps.restore.outputs.cache-hit != 'true'
      uses: actions/cache/save@v6
      with:
        path: ${{ runner.temp }}/geneval2-pip
        key: ${{ steps.key.outputs.key }}
    - name: Gate
      id: gate
      shell: bash # This sets pipefail, so that tee doesn't hide a failure.
      env: # The inputs go through the environment, so that the shell never runs any of their text.
        BASELINE: ${{ inputs.baseline }}
        CANDIDATE: ${{ inputs.candidate }}
        MAX_DROP: ${{ inputs.max-drop }}
        ARGS: ${{ inputs.args }}
      run: |
        read -ra extra_args <<< "${ARGS//$'\n'/ }"
        result_directory=$(mktemp -d "$RUNNER_TEMP/geneval2-gate.XXXXXX")
        status=0
        python -m geneval2 regression --baseline "$BASELINE" ${CANDIDATE:+--candidate "$CANDIDATE"} \
          ${MAX_DROP:+--max-drop "$MAX_DROP"} "${extra_args[@]}" --json "$result_directory/gate.json" \
          | tee -a "$GITHUB_STEP_SUMMARY" "$result_directory/gate.md" || status=$?
        python -I - "$result_directory" >> "$GITHUB_OUTPUT" << 'PYTHON'
        import json, sys
        from pathlib import Path

        path = Path(sys.argv[1], "gate.json")
        result = json.loads(path.read_bytes()) if path.exists() else {"verdict": "error", "metrics": {}}
        print(f"verdict={result['verdict']}")
        print(f"metrics={json.dumps(result['metrics'])}")
        if primary := next(iter(result["metrics"].values()), None):
            print(f"score={primary['candidate']:.2f}")
            print(f"baseline-score={primary['baseline']:.2f}")
            print(f"report={path.with_suffix('.md')}")
            print(f"run-directory={result['run_directory']}")
            if primary["difference"]:
                print(f"difference={primary['difference']['value']:.2f}")
        PYTHON
        exit "$status"
