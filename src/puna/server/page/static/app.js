// Starts the page.

import { setUpAttaching } from "./attaching.js";
import { setUpComposer } from "./composer.js";
import { setUpNavigation } from "./current.js";
import { showNotice } from "./dom.js";
import { migrate } from "./migration.js";
import { refreshModels } from "./models.js";
import { setUpPicker } from "./picker.js";
import { setUpPulling } from "./pulling.js";
import { setUpScrolling } from "./scrolling.js";
import { setUpSettings } from "./settings.js";
import { setUpSidebar } from "./sidebar.js";
import { setUpThread } from "./thread.js";

// A failure that nothing else deals with is shown above the message box.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  showNotice(event.reason.message);
});

setUpSettings(() => {
  showNotice("");
  refreshModels();
});
setUpAttaching();
setUpComposer();
setUpPicker();
setUpPulling();
setUpScrolling();
setUpSidebar();
setUpThread();

refreshModels();
migrate().finally(setUpNavigation);
