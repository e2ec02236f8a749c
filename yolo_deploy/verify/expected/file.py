from yolo_deploy.verify.comparison import Photo as Photo  # SHIM
from yolo_deploy.verify.comparison import ExpectedFile as ExpectedFile  # SHIM
from yolo_deploy.verify.comparison import read_expected as read_expected  # SHIM
