"""Train NeuroFlow, or any causal LM of transformers, on a folder of text. Run it with --help to see the settings.

accelerate launch --config_file recipes/neuroflow/accelerate.yaml recipes/neuroflow/train.py --data CORPUS
"""

from tunebook import training
from tunebook.config.parse import parse_config
from tunebook.errors import exit_on_user_error
from tunebook.models import neuroflow


@exit_on_user_error
def main() -> None:
    config = parse_config(neuroflow.PRESETS, importer=neuroflow.import_config)
    with training.start_run(config, check=neuroflow.check_inputs, sketch=neuroflow.sketch_run) as run:
        source = neuroflow.open_source(config.model)
        data, tokenizer = neuroflow.load_data(run, source)

        model = neuroflow.load_model(source, tokenizer, config.training.seed)
        model = neuroflow.adapt_model(model, run)
        model = training.add_lora(model, config.lora)

        trainer = training.RecipeTrainer(run, model, data, model.fingerprint)
        best = trainer.fit()

        run.topology.on_main(lambda: neuroflow.export_checkpoint(best, run, source, tokenizer))
        run.topology.on_main(lambda: neuroflow.judge_export(best, run, source, tokenizer, data))


if __name__ == "__main__":
    main()
