import pytest
import tiny

import fedloom


def test_a_site_refuses_a_model_that_cannot_read_its_text(threads):
    tiny.write_csv(threads.files["b"], [(f"服务 非常 {n}", label) for n in range(9) for label in tiny.TOPICS])
    with pytest.raises(fedloom.FedloomError, match=r"'b' .* the model cannot read its text"):
        threads.serve()
