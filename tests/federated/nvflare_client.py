import nvflare.client as flare
from task import Net, train

import weightplane as wp

flare.init()
model = Net()
while flare.is_running():
    wp.load_into(model, flare.receive().params)
    steps = train(model, int(flare.get_site_name()[-1]))
    flare.send(flare.FLModel(params=model.state_dict(), meta={"NUM_STEPS_CURRENT_ROUND": steps}))
