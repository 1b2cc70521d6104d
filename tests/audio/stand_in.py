from tunebook.audio.transcribe import Transcript


class SureOfEnglish:
    """What raw recordings need of a stand-in for Whisper, beyond its `batch_size` and `__call__(clips)`."""

    def judge(self, clips, language=None):
        return [Transcript(text, 0.9, "en") for text in self(clips)]
