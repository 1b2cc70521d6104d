"""Train DeepSeek-V3, a mixture of experts, on text. Run it with --help to see the settings.

accelerate launch --config_file recipes/deepseek_v3/accelerate.yaml recipes/deepseek_v3/train.py --data CORPUS
"""

from tunebook import training
from tunebook.config.parse import parse_config
from tunebook.errors import exit_on_user_error
from tunebook.models import deepseek_v3


@exit_on_user_error
def main() -> None:
    config = parse_config(deepseek_v3.PRESETS)
    with training.start_run(config, check=deepseek_v3.check_inputs, sketch=deepseek_v3.sketch_run) as run:
        source = deepseek_v3.open_source(config)
        data, tokenizer = deepseek_v3.load_data(run, source)

        model = deepseek_v3.load_model(run, source, tokenizer)
        model = deepseek_v3.adapt_model(model, run)
        model = training.add_lora(model, config.lora)

        trainer = training.RecipeTrainer(run, model, data, model.fingerprint)
        trainer.add_callback(deepseek_v3.Balancer(trainer))
        run.topology.on_main(lambda: deepseek_v3.record_model(run, model.config, tokenizer))
        best = trainer.fit()

        run.topology.on_main(lambda: deepseek_v3.export_checkpoint(best, run, model.config, tokenizer))
        run.topology.on_main(lambda: deepseek_v3.judge_export(best, run, source, tokenizer, data))


if __name__ == "__main__":
    main()
