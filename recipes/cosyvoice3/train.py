"""Fine-tune CosyVoice3's language model or its flow. Run it with --help to see the settings.

accelerate launch --config_file recipes/cosyvoice3/accelerate.yaml recipes/cosyvoice3/train.py --data.path RECORDINGS
"""

from tunebook import training
from tunebook.config.parse import parse_config
from tunebook.errors import exit_on_user_error
from tunebook.models import cosyvoice3


@exit_on_user_error
def main() -> None:
    train(parse_config(cosyvoice3.PRESETS, importer=cosyvoice3.import_config))


def train(config: cosyvoice3.CosyVoice3Config) -> bool:
    """Train, judge and export. Return False if a signal stopped the run early, after it saved a checkpoint."""
    with training.start_run(config, check=cosyvoice3.check_inputs, sketch=cosyvoice3.sketch_run) as run:
        folder = cosyvoice3.open_folder(config.model.path)
        judge = cosyvoice3.Judge(run, folder)
        data = cosyvoice3.load_texts(run, folder) if config.grpo.enabled else cosyvoice3.load_data(config, folder)
        cosyvoice3.save_voices(run, data)

        if config.model.train_module == "flow":
            model = cosyvoice3.load_flow(folder, config.flow.dropout)
        else:
            model = cosyvoice3.load_model(folder, config.loss.label_smoothing)
        model = cosyvoice3.adapt_model(model, run, data)
        if config.dpo.enabled:
            data = cosyvoice3.with_reference(data, model, run)
        model = training.add_lora(model, config.lora, config.lora.also_train)

        trainer = training.RecipeTrainer(run, model, data, model.fingerprint)
        judge.follow(trainer)
        best = trainer.fit()
        judge.conclude(best)
        export, adapter = run.output_dir / "export", run.output_dir / "adapter"
        run.topology.on_main(lambda: cosyvoice3.export_checkpoint(best, export, adapter, config=run.config))
        return True
    return False


if __name__ == "__main__":
    main()
